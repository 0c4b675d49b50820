/* Table 1 of FIPS 204, under its own letters, and the layout of keys and signatures (7.2). */
#pragma once

enum {
    N = 256,
    Q = 8380417,
    K = 4,
    L = 4,
    D = 13,
    TAU = 39,
    ETA = 2,
    BETA = TAU * ETA,
    GAMMA1 = 1 << 17,
    GAMMA2 = (Q - 1) / 88,
    OMEGA = 80,
};

/* The bits of a packed coefficient. */
enum { S_BITS = 3, T0_BITS = D, T1_BITS = 10, Z_BITS = 18, W1_BITS = 6 };

#define PACKED_SIZE(bits) ((size_t)(bits)*N / 8)

enum { SHORT_HASH_SIZE = 32, LONG_HASH_SIZE = 64 };

/* Both keys begin with rho, and a signature with the commitment's hash. */
#define PUBLIC_T1(i) (SHORT_HASH_SIZE + (i)*PACKED_SIZE(T1_BITS))
#define PRIVATE_K SHORT_HASH_SIZE
#define PRIVATE_TR (PRIVATE_K + SHORT_HASH_SIZE)
#define PRIVATE_S1(j) (PRIVATE_TR + LONG_HASH_SIZE + (j)*PACKED_SIZE(S_BITS))
#define PRIVATE_S2(i) PRIVATE_S1(L + (i))
#define PRIVATE_T0(i) (PRIVATE_S2(K) + (i)*PACKED_SIZE(T0_BITS))
#define SIGNATURE_Z(j) (SHORT_HASH_SIZE + (j)*PACKED_SIZE(Z_BITS))
#define SIGNATURE_HINTS SIGNATURE_Z(L)
