---
- name: Run a cell of a study, or ask for the fingerprints of cells
  hosts: "{{ study_host | default([]) }}"
  gather_facts: false
  tasks:
    - name: Run the command
      ansible.builtin.command:
        argv:
          - "{{ swtpm_timing_command | default('swtpm-timing') }}"
          - study
          - "{{ study_command }}"
          - "{{ study_folder }}/files/{{ study_file }}"
          - "{{ study_cells }}"
          - "{{ study_folder }}"
      changed_when: true

    - name: Fetch what it left
      ansible.builtin.fetch:
        src: "{{ study_folder }}/answer"
        dest: "{{ study_answer }}"
        flat: true
