foreach name : ['save-watcher', 'wrapper']
  executable(
    name,
    name + '.c',
    link_args: ['-Wl,-z,relro,-z,now'],
    install: true,
    install_dir: package_dir / 'lib',
  )
endforeach

install_data('hook.in', 'timing.rng', install_dir: data_dir / 'libvirt')
install_subdir('apparmor', install_dir: data_dir / 'libvirt')
install_subdir('selinux', install_dir: data_dir / 'libvirt')
