---
- name: Install the packages that debian_packages_names lists
  hosts: all
  gather_facts: false
  roles:
    - debian_packages
