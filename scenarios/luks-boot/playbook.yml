---
- name: Install what makes an encrypted disk that boots a unified kernel image
  hosts: all
  gather_facts: false
  roles:
    - role: debian_packages
      debian_packages_names:
        - cryptsetup-bin
        - dosfstools
        - dracut-core
        - e2fsprogs
        - fdisk
        - mtools
        - systemd-boot-efi
        - systemd-cryptsetup
        - systemd-ukify
        - zstd
  tasks:
    - name: Copy the script that makes the disk
      ansible.builtin.copy:
        src: make-disk
        dest: /opt/luks-boot/
        mode: "0755"
        directory_mode: "0755"
