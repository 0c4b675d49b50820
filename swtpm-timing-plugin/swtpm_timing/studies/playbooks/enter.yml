---
- name: Give a host the study's files
  hosts: "{{ study_host | default([]) }}"
  gather_facts: false
  tasks:
    # The name is random. Unlike the file module, mkdir refuses a folder that somebody else made.
    - name: Make a private folder
      ansible.builtin.command:
        argv: [mkdir, -m, "0700", "{{ study_folder }}"]
      changed_when: true

    - name: Unpack the files
      ansible.builtin.unarchive:
        src: "{{ study_bundle }}"
        dest: "{{ study_folder }}"
        extra_opts: [--no-same-owner]
