"""Loading a study: the label tables behind some paths, joined with their images, as arms."""
