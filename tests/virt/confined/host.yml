---
- name: Make the image a libvirt host that can boot with AppArmor or with SELinux
  hosts: all
  gather_facts: false
  tasks:
    - name: Have the kernel log every denial
      ansible.builtin.copy:
        content: "kernel.printk_ratelimit = 0\n"
        dest: /etc/sysctl.d/denials.conf
        mode: "0644"

    - name: Copy the rules that Debian's SELinux policy lacks
      ansible.builtin.copy:
        src: stock.cil
        dest: /var/tmp/stock.cil
        mode: "0644"

    - name: Load them, fetch swtpm's package, and label all files, which is slow on an emulated CPU
      ansible.builtin.shell: |
        set -e
        useradd --create-home user
        semodule --noreload --install /var/tmp/stock.cil
        (cd /var/tmp && apt-get download swtpm)
        setfiles -m -F -e /dev -e /proc -e /sys /etc/selinux/default/contexts/files/file_contexts /
      changed_when: true
