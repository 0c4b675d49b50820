def main(run):
    with run.phase("draw"):
        run.guest.run("tpm2 getrandom 8")
