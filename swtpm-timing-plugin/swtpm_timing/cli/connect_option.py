"""The -c flag of the commands that talk to libvirt."""

import click

connect_option = click.option(
    "-c",
    "--connect",
    "uri",
    metavar="URI",
    envvar="VIRSH_DEFAULT_CONNECT_URI",
    help="The libvirt to use. By default virsh's, which LIBVIRT_DEFAULT_URI sets.",
)
