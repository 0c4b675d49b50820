#!/bin/sh
# Seals a disk's key to the TPM, and then unlocks the disk $UNLOCKS times.
# Like many such scripts, it derives its primary key anew whenever it needs it.
set -eu

primary() {
    tpm2 createprimary -Q -C o -G "$ALGORITHM" -c primary.ctx
}

tpm-phase enrol
primary
head -c 32 /dev/urandom | tpm2 create -Q -C primary.ctx -i - -u key.pub -r key.priv

tpm-phase unlock
for _ in $(seq "$UNLOCKS"); do
    primary
    tpm2 load -Q -C primary.ctx -u key.pub -r key.priv -c key.ctx
    tpm2 unseal -c key.ctx >/dev/null
done
