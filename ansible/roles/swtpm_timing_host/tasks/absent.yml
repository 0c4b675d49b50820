---
- name: Remove the hook and the wrapper
  ansible.builtin.command:
    argv: ["{{ swtpm_timing_host_command }}", libvirt, uninstall]
  when: swtpm_timing_host_found.stat.exists
  changed_when: true

- name: Remove the command and its folder
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop:
    - "{{ swtpm_timing_host_link }}"
    - "{{ swtpm_timing_host_folder }}"
  when: swtpm_timing_host_found.stat.exists
