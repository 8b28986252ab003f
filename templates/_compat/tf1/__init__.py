"""The private names of TF1's variable scopes and stores."""
