---
# The packages to install, without those that they only recommend. A guest that has them all
# needs no mirror.
debian_packages_names: []
