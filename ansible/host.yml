---
- name: Set up a libvirt host for timed TPMs
  hosts: all
  gather_facts: false
  roles:
    - swtpm_timing_host
