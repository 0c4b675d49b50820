import click

from swtpm_timing.cli import completion


@click.command()
@click.argument("shell", type=click.Choice(completion.SHELLS))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print the completion script for a shell.

    To use it in bash: source <(swtpm-timing completion bash)
    """
    click.echo(completion.script(ctx.find_root().command, shell), nl=False)
