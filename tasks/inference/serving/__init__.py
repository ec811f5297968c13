"""`tessera serve`: a model behind OpenAI's image routes and MLflow's `/invocations`.

A request enters through `gate`, which checks the password and ties it to the version that is
live. `routes` hands it to `openai_api` or `invocations`, which make questions of it. `scheduler`
answers those in batches, on the one thread that uses the model. Meanwhile `following` watches the
alias, and has `versions` load whatever it names.
"""
