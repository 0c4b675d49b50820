---
- name: Run one cell of a study
  hosts: "{{ study_host | default([]) }}"
  gather_facts: false
  tasks:
    - name: Run the cell
      ansible.builtin.command:
        argv:
          - "{{ swtpm_timing_command | default('swtpm-timing') }}"
          - study
          - cell
          - "{{ study_folder }}/files/{{ study_file }}"
          - "{{ study_cell }}"
          - "{{ study_folder }}"
      changed_when: true

    - name: Fetch what it left
      ansible.builtin.fetch:
        src: "{{ study_folder }}/cell.zip"
        dest: "{{ study_archive }}"
        flat: true
