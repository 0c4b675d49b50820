---
- name: Replace the folder by its copy, if there is one
  ansible.builtin.shell: |
    set -e
    rm -rf "$FOLDER"
    mv -T "$BACKUP" "$FOLDER"
    rmdir --ignore-fail-on-non-empty "$FOLDER"
  args:
    removes: "{{ swtpm_timing_host_backup }}"
  environment:
    FOLDER: "{{ swtpm_timing_host_folder }}"
    BACKUP: "{{ swtpm_timing_host_backup }}"
