# An invented chip
overconst: 20
overinrate: 0.01
overoutrate: 0.02
decrypt: 300
encrypt: 150
sign: 310
hashrate: 0.001
