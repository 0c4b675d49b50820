---
- name: Install GRUB's parts, but not as the machine's boot loader
  ansible.builtin.include_role:
    name: debian_packages
  vars:
    debian_packages_names: [cpio, grub-efi-amd64-bin]

- name: Copy the program that loads IMA's policy
  ansible.builtin.copy:
    src: init
    dest: "{{ __measured_boot_init | dirname }}/"
    mode: "0755"
    directory_mode: "0755"

- name: Read the running kernel's command line
  ansible.builtin.slurp:
    src: /proc/cmdline
  register: measured_boot_running

- name: Build the boot loader and list the known-good files
  ansible.builtin.script:
    cmd: build {{ (measured_boot_kernel_arguments ~ ' ' ~ __measured_boot_added_arguments) | quote }}
  register: measured_boot_build
  changed_when: measured_boot_build.stdout | trim | length > 0
