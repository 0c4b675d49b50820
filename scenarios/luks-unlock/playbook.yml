---
- name: Install clevis and cryptsetup, but not their parts for the initramfs
  hosts: all
  gather_facts: false
  roles:
    - role: debian_packages
      debian_packages_names: [clevis-luks, clevis-tpm2, cryptsetup-bin]
