---
# present or absent. Removal is refused while a VM asks for a profile, and keeps profiles and traces.
swtpm_timing_host_state: present

# A wheel or a source archive of swtpm-timing, on the control node. Needed unless absent.
swtpm_timing_host_archive: ""

# Profiles of your own, on the control node. Give the same ones to hosts that VMs migrate between.
swtpm_timing_host_profiles: []

# A folder for this role alone, which gets the archive and a Python environment.
swtpm_timing_host_folder: /opt/swtpm-timing

# Further arguments for `pip install`.
swtpm_timing_host_pip_arguments: ""

# Debian's names. The compiler and the headers are for libvirt-python, and for a source archive.
swtpm_timing_host_packages:
  - gcc
  - libc6-dev
  - libssl-dev
  - libtpms-dev
  - libvirt-clients
  - libvirt-daemon-system
  - libvirt-dev
  - pkgconf
  - python3-dev
  - python3-packaging
  - python3-venv
  - qemu-system-x86
  - swtpm
  - swtpm-tools
