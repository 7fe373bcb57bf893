"""The names of the files in a saved model's directory. Planning imports this module, so it imports nothing."""

DESCRIPTION_FILE_NAME = "model.json"
FOLD_FILE_NAME_TEMPLATE = "fold-{fold}.safetensors"
OUTDATED_MARKER_NAME = "OUTDATED.txt"  # present once the study that fitted the model has changed
CARD_FILE_NAME = "README.md"  # the model card
CARD_DATA_FILE_NAME = "card.json"  # the card's contents, which `adapt` and `predict --report` read
