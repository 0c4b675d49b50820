---
- name: Ask which of the packages are installed
  ansible.builtin.command:
    argv: "{{ ['dpkg-query', '--show', '--showformat=${db:Status-Status}\n', '--'] + debian_packages_names }}"
  register: debian_packages_query
  check_mode: false
  changed_when: false
  failed_when: debian_packages_query.rc not in [0, 1]
  when: debian_packages_names | length > 0

- name: Install the missing packages, unless that would remove another
  ansible.builtin.apt:
    name: "{{ debian_packages_names }}"
    install_recommends: false
    update_cache: true
    fail_on_autoremove: true
  when:
    - debian_packages_query is not skipped
    - debian_packages_query.rc != 0 or debian_packages_query.stdout_lines | unique != ['installed']
