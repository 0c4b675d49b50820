---
- name: Install libvirt, swtpm and the build tools
  ansible.builtin.package:
    name: "{{ swtpm_timing_host_packages }}"
  when: swtpm_timing_host_packages | length > 0

- name: Make the folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    owner: root
    mode: "0755"
  loop:
    - "{{ swtpm_timing_host_folder }}"
    - /etc/swtpm-timing/profiles

- name: Copy the profiles
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /etc/swtpm-timing/profiles/
    owner: root
    mode: "0644"
  loop: "{{ swtpm_timing_host_profiles }}"

- name: Copy the archive
  ansible.builtin.copy:
    src: "{{ swtpm_timing_host_archive }}"
    dest: "{{ swtpm_timing_host_folder }}/{{ swtpm_timing_host_archive | basename }}"
    owner: root
    mode: "0644"
  register: swtpm_timing_host_copied

- name: Install the archive
  ansible.builtin.pip:
    name: "{{ swtpm_timing_host_folder }}/{{ swtpm_timing_host_archive | basename }}"
    state: forcereinstall
    virtualenv: "{{ swtpm_timing_host_venv }}"
    virtualenv_command: /usr/bin/python3 -m venv
    extra_args: "{{ swtpm_timing_host_pip_arguments }}"
    umask: "0022"
  when: swtpm_timing_host_copied is changed or not swtpm_timing_host_found.stat.exists

- name: Put the command on the PATH
  ansible.builtin.file:
    src: "{{ swtpm_timing_host_command }}"
    path: "{{ swtpm_timing_host_link }}"
    state: link

- name: Install the hook and the wrapper, and prove that libvirtd uses them
  ansible.builtin.command:
    argv: ["{{ swtpm_timing_host_command }}", libvirt, install]
  register: swtpm_timing_host_installed
  changed_when: not swtpm_timing_host_installed.stdout.startswith("Already")
