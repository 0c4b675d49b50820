---
- name: Install libvirt, swtpm and the build tools
  ansible.builtin.package:
    name: "{{ swtpm_timing_host_packages }}"
  when: swtpm_timing_host_packages | length > 0

- name: Install it, or leave the host as it was
  ansible.builtin.include_tasks: install.yml

- name: Put the command on the PATH
  ansible.builtin.file:
    src: "{{ swtpm_timing_host_command }}"
    path: "{{ swtpm_timing_host_link }}"
    state: link

- name: Make the folder for profiles
  ansible.builtin.file:
    path: /etc/swtpm-timing/profiles
    state: directory
    owner: root
    mode: "0755"

- name: Copy the profiles
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /etc/swtpm-timing/profiles/
    owner: root
    mode: "0644"
  loop: "{{ swtpm_timing_host_profiles }}"
