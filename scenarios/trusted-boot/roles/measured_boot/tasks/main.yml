---
- name: Install GRUB's parts, but not as the machine's boot loader
  ansible.builtin.include_role:
    name: debian_packages
  vars:
    debian_packages_names: [cpio, grub-efi-amd64-bin]

- name: Have IMA measure modules, programs and libraries
  ansible.builtin.copy:
    src: ima-policy
    dest: /etc/ima/
    mode: "0644"
    directory_mode: "0755"

- name: Load modules at each boot
  ansible.builtin.copy:
    content: "{{ measured_boot_modules | join('\n') }}\n"
    dest: /etc/modules-load.d/measured-boot.conf
    mode: "0644"

- name: Make a folder for what a TPM's arrival starts
  ansible.builtin.file:
    path: /etc/systemd/system/dev-tpm0.device.wants
    state: directory
    mode: "0755"

- name: Start tcsd when a TPM appears
  ansible.builtin.file:
    src: /lib/systemd/system/tcsd.service
    dest: /etc/systemd/system/dev-tpm0.device.wants/tcsd.service
    state: link

# Else a boot without a TPM would wait 90 s for one.
- name: Let the boot end without tcsd
  ansible.builtin.file:
    path: /etc/systemd/system/multi-user.target.wants/tcsd.service
    state: absent

- name: Build the boot loader and list the known-good files
  ansible.builtin.script:
    cmd: build {{ measured_boot_kernel_arguments | quote }}
  register: measured_boot_build
  changed_when: measured_boot_build.stdout | trim | length > 0
