#!/bin/sh
# A TLS server whose key never leaves the TPM, through OpenSSL's tpm2 provider, and one handshake.
#
# The provider asks the TPM what it can do, and offers OpenSSL all of that. So under a persona it
# leaves the ciphers to software, as it does on the real chip.
set -eu

# Hashes stay in software: a handshake keeps more of them open than /dev/tpmrm0 has slots.
with_tpm() {
    command=$1
    shift
    exec openssl "$command" -provider default -provider tpm2 \
        -propquery '?provider=tpm2,tpm2.digest!=yes' "$@"
}

tpm-phase --baseline enrol
(with_tpm genpkey -algorithm EC -pkeyopt group:P-256 -out key.pem)
(with_tpm req -new -x509 -key key.pem -subj /CN=server -out certificate.pem)

tpm-phase --baseline start
rm -f socket
(with_tpm s_server -unix socket -key key.pem -cert certificate.pem -www -naccept 1) >/dev/null &
server=$!
until [ -S socket ]; do
    kill -0 $server
    sleep 0.1
done

tpm-phase handshake
echo 'GET / HTTP/1.0' |
    openssl s_client -unix socket -CAfile certificate.pem -verify_return_error -quiet >page.html
wait $server
grep 'Cipher is' page.html
