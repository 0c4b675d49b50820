---
- name: Reload nginx if it runs
  ansible.builtin.command:
    cmd: /usr/sbin/nginx -s reload
    removes: /run/nginx.pid
