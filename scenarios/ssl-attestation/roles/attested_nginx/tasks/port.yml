---
# On another site's port, this one would take its visitors. On another program's, nginx would not
# start again.
- name: Look for other sites on the port
  ansible.builtin.command:
    argv:
      - grep
      - --dereference-recursive
      - --files-with-matches
      - --exclude={{ __attested_nginx_site | basename }}
      - --extended-regexp
      - '^[^#]*\<listen\s+(\S*:)?{{ attested_nginx_port | int }}\>'
      - /etc/nginx
  register: attested_nginx_sites
  check_mode: false
  changed_when: false
  failed_when: false

- name: Look for programs on the port
  ansible.builtin.command:
    cmd: ss --no-header --listening --tcp --numeric --processes sport {{ attested_nginx_port | int }}
    removes: "{{ __attested_nginx_booted }}"
  register: attested_nginx_sockets
  check_mode: false
  changed_when: false

- name: Refuse to share the port
  ansible.builtin.assert:
    that: __attested_nginx_others | length == 0
    fail_msg: >-
      Port {{ attested_nginx_port }} is taken by {{ __attested_nginx_others | join(', ') }}:
      set attested_nginx_port to a free one
    quiet: true
  vars:
    __attested_nginx_others: >-
      {{ attested_nginx_sites.stdout_lines
         + attested_nginx_sockets.stdout | regex_findall('\("([^"]+)",pid=') | difference(['nginx']) }}
