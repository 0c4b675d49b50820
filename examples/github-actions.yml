---
# Fails a pull request that makes the TPM's work slower. Copy it to .github/workflows/tpm.yml, and
# set the repository variables SWTPM_TIMING_GIT and SWTPM_TIMING_REF to where swtpm-timing is
# cloned from, and to the release to use. The study is tpm/study.toml, with vm = false, and best with
# mode = "account". Merge the study first: the job needs it in the base too.
name: TPM cost
"on": pull_request

jobs:
  study:
    runs-on: ubuntu-latest
    container: debian:12
    steps:
      - name: Install swtpm-timing
        env:
          SOURCE: ${{ vars.SWTPM_TIMING_GIT }}
          RELEASE: ${{ vars.SWTPM_TIMING_REF }}
        run: |
          apt-get update && apt-get install -y ca-certificates git tpm2-tools
          git clone --depth 1 --branch "$RELEASE" "$SOURCE" /opt/swtpm-timing
          /opt/swtpm-timing/run setup --no-vms
          echo /opt/swtpm-timing/.venv/bin >>"$GITHUB_PATH"

      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: old
      - uses: actions/checkout@v4
        with:
          path: new

      # Build your application in old/ and in new/ here.

      - name: Run the study before and after
        run: |
          # A budget that the base breaks is not this change's fault, and `compare` checks NEW's.
          swtpm-timing study run old/tpm/study.toml -o old.results || test $? = 1
          swtpm-timing study run new/tpm/study.toml -o new.results || test $? = 1
          swtpm-timing study report new.results --format markdown >>"$GITHUB_STEP_SUMMARY"

      - name: Compare
        run: swtpm-timing study compare old.results new.results --junit tpm.xml

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: tpm-study
          path: |
            new.results/report.html
            tpm.xml

  # A study with a VM, tpm/vm.toml, as the runner's own user. Its guest is built once.
  vm:
    runs-on: ubuntu-latest
    steps:
      - name: Install swtpm-timing
        env:
          SOURCE: ${{ vars.SWTPM_TIMING_GIT }}
          RELEASE: ${{ vars.SWTPM_TIMING_REF }}
        run: |
          git clone --depth 1 --branch "$RELEASE" "$SOURCE" "$RUNNER_TEMP/swtpm-timing"
          "$RUNNER_TEMP/swtpm-timing/run" setup
          echo "$RUNNER_TEMP/swtpm-timing/.venv/bin" >>"$GITHUB_PATH"

      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        id: guests
        with:
          path: guests.tar.zst
          key: guests-${{ vars.SWTPM_TIMING_REF }}-${{ hashFiles('tpm/vm.toml') }}

      - name: Import the guest
        if: steps.guests.outputs.cache-hit == 'true'
        run: swtpm-timing image import guests.tar.zst
      - name: Allow the user namespace in which it is built
        if: steps.guests.outputs.cache-hit != 'true'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0

      - name: Run the study
        run: swtpm-timing study run tpm/vm.toml

      - name: Export the guest
        if: steps.guests.outputs.cache-hit != 'true'
        run: swtpm-timing image export guests.tar.zst
