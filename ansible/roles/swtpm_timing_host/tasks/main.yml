---
- name: Check the settings
  ansible.builtin.assert:
    that:
      - swtpm_timing_host_state in ["present", "absent"]
      - swtpm_timing_host_state == "absent" or swtpm_timing_host_archive | length > 0
    fail_msg: >-
      swtpm_timing_host_state must be present or absent, and present needs
      swtpm_timing_host_archive: a wheel or a source archive of swtpm-timing
    quiet: true

- name: Look for an installation
  ansible.builtin.stat:
    path: "{{ swtpm_timing_host_command }}"
  register: swtpm_timing_host_found

- name: Make swtpm-timing {{ swtpm_timing_host_state }}
  ansible.builtin.include_tasks: "{{ swtpm_timing_host_state }}.yml"
