---
- name: Install the authentication program and its vault
  hosts: all
  gather_facts: false
  tasks:
    - name: Copy the programs
      ansible.builtin.copy:
        src: files/
        dest: /opt/sealed-storage/
        mode: "0755"
        directory_mode: "0755"
