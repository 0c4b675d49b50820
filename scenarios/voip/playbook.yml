---
- name: Set up a guest as either a phone or the SIP server
  hosts: all
  gather_facts: false
  tasks:
    - name: Copy the settings of baresip and Kamailio, and the phones' scripts
      ansible.builtin.copy:
        src: files/{{ item.path }}
        dest: /opt/voip/{{ item.path | dirname }}/
        mode: "{{ item.mode }}"
        directory_mode: "0755"
      loop:
        - { path: baresip/config, mode: "0644" }
        - { path: kamailio.cfg, mode: "0644" }
        - { path: prepare, mode: "0755" }
        - { path: protect, mode: "0755" }

    # Installing it would bring 300 MB of Mesa and LLVM, for a video module.
    - name: Unpack Debian's baresip
      ansible.builtin.shell:
        cmd: |
          set -e
          apt-get download baresip-core
          dpkg-deb --extract baresip-core_*.deb baresip-core
          rm baresip-core_*.deb
        chdir: /opt/voip
        creates: /opt/voip/baresip-core/usr/bin/baresip

    - name: Make a folder for speech and recordings
      ansible.builtin.file:
        path: /var/lib/voip
        state: directory
        mode: "0700"

    - name: Keep Debian's Kamailio, which admits anyone, from starting at boot
      ansible.builtin.file:
        path: /etc/systemd/system/multi-user.target.wants/kamailio.service
        state: absent
