//! Every operator but the matrix products and attention.
