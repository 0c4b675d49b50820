---
- name: Refuse a port that is taken
  ansible.builtin.import_tasks: port.yml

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

- name: Add the site, unless nginx could not start with it
  block:
    - name: Add the site
      ansible.builtin.template:
        src: ssl-attestation.conf.j2
        dest: "{{ __attested_nginx_site }}"
        mode: "0644"
      notify: Reload nginx if it runs

    - name: Have nginx check its settings
      ansible.builtin.command:
        cmd: /usr/sbin/nginx -t
        removes: "{{ __attested_nginx_booted }}"
      register: attested_nginx_check
      changed_when: false
  rescue:
    - name: Take the site away
      ansible.builtin.file:
        path: "{{ __attested_nginx_site }}"
        state: absent

    - name: Say why
      ansible.builtin.fail:
        msg: "The site was not added: {{ attested_nginx_check.stderr | default(ansible_failed_result.msg) }}"
