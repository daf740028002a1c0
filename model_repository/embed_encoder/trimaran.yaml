# Sentences of similar length share a batch. The mask's zeros hide the padding from the model.
padding:
  inputs:
    input_ids: {value: 0}
    attention_mask: {value: 0}
    token_type_ids: {value: 0}
  outputs:
    last_hidden_state: {}
