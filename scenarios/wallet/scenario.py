"""Digital wallets, after Tate and Vishwanathan. The buyer's TPM is the guest's."""

from collections.abc import Sequence

from swtpm_timing.guests import device
from swtpm_timing.papers.designs.counters import (
    Certificate,
    Counters,
    LogCounters,
    LogSetup,
    TreeCounters,
    Verifier,
    zipf_requests,
)
from swtpm_timing.papers.designs.wallet import Buyer, Directory, Issuer, Merchant
from swtpm_timing.scenarios.run import Run

CREDIT = 1_000_000
BAD_COUNTER = "error 0x45$"


def shop(
    run: Run,
    scheme: str,
    counters: Counters[Certificate],
    verifier: Verifier[Certificate],
    requests: Sequence[int],
) -> tuple[Buyer[Certificate], Merchant[Certificate]]:
    directory: Directory[Certificate] = Directory()
    issuer, buyer = Issuer("issuer", directory), Buyer("buyer", counters)
    merchants = [Merchant(name, directory) for name in ("books", "music")]
    issuer.enrol(buyer, verifier)
    with run.phase(f"{scheme}-open"):
        for counter in range(run.parameters["counters"]):
            issuer.open_wallet(buyer, counter, CREDIT)
    opened = dict(buyer.tokens)
    with run.phase(f"{scheme}-purchases"):
        for number, counter in enumerate(requests):
            merchants[number % 2].sell(buyer, counter, 1)
    spent = sum(CREDIT - token.balance for token in buyer.tokens.values())
    run.check(spent == len(requests), "the balances do not add up")

    honest, buyer.tokens = buyer.tokens, opened
    with run.attack(f"{scheme}-replayed-balance", refused_with="replayed"):
        merchants[0].sell(buyer, requests[0], CREDIT)
    buyer.tokens = honest
    return buyer, merchants[0]


def main(run: Run) -> None:
    count, purchases = run.parameters["counters"], run.parameters["purchases"]
    requests = [number % count for number in range(purchases)]
    if run.parameters["requests"] == "zipf":
        requests = zipf_requests(count, purchases, seed=0)

    with run.baseline("unguarded"):
        balances = [CREDIT] * count
        for counter in requests:
            balances[counter] -= 1

    with device.opened(run.guest) as connection:
        with run.phase("keys"):
            log = LogCounters(connection, LogSetup.create(connection))
            tree = TreeCounters(connection, count)

        buyer, merchant = shop(run, "log", log, log.verifier, requests)
        log.log.pop()  # the latest purchase, hidden from a read of another wallet
        with run.attack("log-with-a-gap", refused_with="has a gap"):
            merchant.sell(buyer, (requests[-1] + 1) % count, 1)

        tree_buyer, tree_merchant = shop(run, "tree", tree, tree.verifier, requests)
        tree.nodes[(1 << tree.depth) + requests[0]] = (1).to_bytes(20)  # as when it was opened
        with run.attack("tree-forged-path", refused_with=BAD_COUNTER):
            tree_merchant.sell(tree_buyer, requests[0], 1)
