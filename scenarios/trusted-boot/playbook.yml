---
- name: Make a guest's boot measurable
  hosts: all
  gather_facts: false
  roles:
    - measured_boot
