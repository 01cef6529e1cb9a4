// The kernels for any processor.
#include "adam.h"
#include "codec.h"

namespace msamp {

const Kernels kPortableKernels = {encode<Scalar>, decode<Scalar>, recode<Scalar>, adam<Scalar>};

}  // namespace msamp
