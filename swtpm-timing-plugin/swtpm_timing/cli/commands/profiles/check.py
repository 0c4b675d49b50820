import click

from swtpm_timing import profiles
from swtpm_timing.cli import completion
from swtpm_timing.options import Options
from swtpm_timing.plugin import compiler


@click.command("check")
@click.argument("names", nargs=-1, metavar="[NAME|FILE]...", shell_complete=completion.profiles)
def command(names: tuple[str, ...]) -> None:
    """Check that the plugin can run these profiles, or all that can be named."""
    for name in names or profiles.names():
        profile = profiles.load(name)
        compiler.pricer(profile, Options())
        click.echo(f"{name}: ok, {profiles.digest(profile)}")
