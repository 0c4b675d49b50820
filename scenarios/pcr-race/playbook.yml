---
- name: Install the TPM's clients, and what keeps IMA busy
  hosts: all
  gather_facts: false
  tasks:
    - name: Copy the programs
      ansible.builtin.copy:
        src: files/
        dest: /opt/pcr-race/
        mode: "0755"
        directory_mode: "0755"
