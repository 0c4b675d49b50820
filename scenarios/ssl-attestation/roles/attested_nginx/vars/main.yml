---
__attested_nginx_site: /etc/nginx/conf.d/ssl-attestation.conf

# Is there in a running guest, and not in an image that is being built.
__attested_nginx_booted: /run/systemd/system
