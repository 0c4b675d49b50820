---
- name: Install nginx, with Lua
  ansible.builtin.include_role:
    name: debian_packages
  vars:
    debian_packages_names: [libnginx-mod-http-lua, nginx, openssl]

- name: Copy the page
  ansible.builtin.copy:
    src: index.html
    dest: /var/www/ssl-attestation/
    mode: "0644"
    directory_mode: "0755"

- name: Copy the code that answers with a quote
  ansible.builtin.copy:
    src: ssl_attestation.lua
    dest: /usr/local/share/lua/5.1/
    mode: "0644"
    directory_mode: "0755"
  notify: Reload nginx if it runs

- name: Make the site's key and certificate
  ansible.builtin.command:
    cmd: >-
      openssl req -x509 -newkey rsa:2048 -noenc -days 36500 -subj /CN=ssl-attestation
      -keyout /etc/nginx/ssl-attestation.key -out /etc/nginx/ssl-attestation.pem
    creates: /etc/nginx/ssl-attestation.pem
  notify: Reload nginx if it runs

- name: Add the site
  ansible.builtin.template:
    src: ssl-attestation.conf.j2
    dest: /etc/nginx/conf.d/ssl-attestation.conf
    mode: "0644"
  notify: Reload nginx if it runs
