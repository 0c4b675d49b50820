---
- name: Install a web server that attests to what it serves
  hosts: all
  gather_facts: false
  roles:
    - attested_nginx
