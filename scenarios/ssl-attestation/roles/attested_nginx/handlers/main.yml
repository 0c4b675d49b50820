---
- name: Reload nginx if it runs  # noqa: command-instead-of-module (no module reloads without starting)
  ansible.builtin.command:
    cmd: systemctl try-reload-or-restart nginx
    removes: "{{ __attested_nginx_booted }}"
