---
# `libvirt install` undoes its own work if it fails. These tasks do the same for the package.

- name: Put the folder back, if an earlier run was interrupted
  ansible.builtin.import_tasks: put_back.yml

- name: See whether the archive is new to this host
  ansible.builtin.copy:
    src: "{{ swtpm_timing_host_archive }}"
    dest: "{{ swtpm_timing_host_archive_copy }}"
    owner: root
    mode: "0644"
  check_mode: true
  register: swtpm_timing_host_compared

- name: Install the package, the hook and the wrapper
  block:
    - name: Install the package
      when: swtpm_timing_host_compared is changed or not swtpm_timing_host_found.stat.exists
      block:
        - name: Keep a copy of the folder
          ansible.builtin.shell: |
            set -e
            rm -rf "$BACKUP.partial"
            if [ -d "$FOLDER" ]; then cp -a "$FOLDER" "$BACKUP.partial"; else mkdir -p "$BACKUP.partial"; fi
            mv -T "$BACKUP.partial" "$BACKUP"
            install -d -m 755 "$FOLDER"
          environment:
            FOLDER: "{{ swtpm_timing_host_folder }}"
            BACKUP: "{{ swtpm_timing_host_backup }}"
          changed_when: true

        - name: Copy the archive
          ansible.builtin.copy:
            src: "{{ swtpm_timing_host_archive }}"
            dest: "{{ swtpm_timing_host_archive_copy }}"
            owner: root
            mode: "0644"

        - name: Install the archive
          ansible.builtin.pip:
            name: "{{ swtpm_timing_host_archive_copy }}"
            state: forcereinstall
            virtualenv: "{{ swtpm_timing_host_venv }}"
            virtualenv_command: /usr/bin/python3 -m venv
            extra_args: "{{ swtpm_timing_host_pip_arguments }}"
            umask: "0022"

    - name: Install the hook and the wrapper, and prove that libvirtd uses them
      ansible.builtin.command:
        argv: ["{{ swtpm_timing_host_command }}", libvirt, install]
      register: swtpm_timing_host_installed
      changed_when: not swtpm_timing_host_installed.stdout.startswith("Already")

  rescue:
    - name: Put the folder back
      ansible.builtin.import_tasks: put_back.yml

    - name: Say why the installation failed
      ansible.builtin.fail:
        msg: "{{ ansible_failed_result.stderr | default(ansible_failed_result.msg, true) }}"

- name: Remove the copy of the folder
  ansible.builtin.shell: mv -T "$BACKUP" "$BACKUP.partial" && rm -rf "$BACKUP.partial"
  args:
    removes: "{{ swtpm_timing_host_backup }}"
  environment:
    BACKUP: "{{ swtpm_timing_host_backup }}"
