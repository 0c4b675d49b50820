---
- name: Give a Debian guest the software for either version of TPM
  hosts: all
  gather_facts: false
  roles:
    - tpm_guest
