---
swtpm_timing_host_venv: "{{ swtpm_timing_host_folder }}/venv"
swtpm_timing_host_command: "{{ swtpm_timing_host_venv }}/bin/swtpm-timing"
swtpm_timing_host_link: /usr/local/bin/swtpm-timing
swtpm_timing_host_archive_copy: "{{ swtpm_timing_host_folder }}/{{ swtpm_timing_host_archive | basename }}"
# Exists while an installation is under way, and holds the folder as it was: empty, if there was none.
swtpm_timing_host_backup: "{{ swtpm_timing_host_folder }}.before"
