---
- name: Refuse an unknown version of TPM
  ansible.builtin.assert:
    that: tpm_guest_versions | reject('in', __tpm_guest_packages) | list == []
    fail_msg: tpm_guest_versions may hold "1.2" and "2.0", in quotes
    quiet: true

# This comes first, as installing TrouSerS starts tcsd.
- name: Start tcsd only on a TPM 1.2
  ansible.builtin.copy:
    src: tpm-1.2-only.conf
    dest: /etc/systemd/system/tcsd.service.d/
    mode: "0644"
    directory_mode: "0755"
  when: "'1.2' in tpm_guest_versions"

- name: Install the TPM software
  ansible.builtin.include_role:
    name: debian_packages
  vars:
    debian_packages_names: "{{ tpm_guest_versions | map('extract', __tpm_guest_packages) | flatten }}"
