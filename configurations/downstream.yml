# Gates the torch image on a slice of a real project's tests. Only a test that newly fails rejects it.
#     extends: [wheels, downstream]

vars:
  # Pin it, so that only torch moves. Its source archive must have the tests; `NAME @ URL` names any other archive.
  downstream-project: linear_operator==0.6.2
  downstream-packages: scipy jaxtyping
  # Arguments for pytest.
  downstream-tests: test/functions test/utils test/operators/test_dense_linear_operator.py

images:
  nightly-torch:
    checks:
      downstream:
        run: python /checks/downstream.py ${{ vars.downstream-tests }}
        files: checks/downstream.py
        env:
          PROJECT: ${{ vars.downstream-project }}
          PACKAGES: ${{ vars.downstream-packages }}
        fail-on: new-failures
        timeout: 1h
