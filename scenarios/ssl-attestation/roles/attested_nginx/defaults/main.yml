---
# The TCP port of the attested site. nginx's other sites stay as they are.
attested_nginx_port: 8443
