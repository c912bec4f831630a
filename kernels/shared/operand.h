// A tensor as it lies among a launch's parameters.
struct Operand {
    Address data;
    uint ne0;
    uint ne1;
    uint ne2;
    uint ne3;
    uint nb0;
    uint nb1;
    uint nb2;
    uint nb3;
};
