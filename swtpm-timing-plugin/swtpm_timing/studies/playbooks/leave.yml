---
- name: Leave nothing of a study on a host
  hosts: "{{ study_host | default([]) }}"
  gather_facts: false
  tasks:
    - name: Remove the folder
      ansible.builtin.file:
        path: "{{ study_folder }}"
        state: absent
