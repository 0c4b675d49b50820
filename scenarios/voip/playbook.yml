---
- name: Set up a guest as either a phone or the SIP server
  hosts: all
  gather_facts: false
  tasks:
    - name: Look for a Kamailio of the guest's own
      ansible.builtin.stat:
        path: /usr/sbin/kamailio
        get_checksum: false
      register: voip_kamailio

    - name: Keep a new Kamailio from starting with Debian's settings, which admit anyone
      ansible.builtin.file:
        src: /dev/null
        dest: /etc/systemd/system/kamailio.service
        state: link
        follow: false
      when: not voip_kamailio.stat.exists

    - name: Install Kamailio, and the libraries of baresip
      ansible.builtin.include_role:
        name: debian_packages
      vars:
        debian_packages_names: [kamailio, kamailio-extra-modules, libre0, librem0, libsndfile1]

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
          apt-get update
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
