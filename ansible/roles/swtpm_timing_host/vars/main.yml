---
swtpm_timing_host_venv: "{{ swtpm_timing_host_folder }}/venv"
swtpm_timing_host_command: "{{ swtpm_timing_host_venv }}/bin/swtpm-timing"
swtpm_timing_host_link: /usr/local/bin/swtpm-timing
